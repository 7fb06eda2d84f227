import re
import shlex

from tools.lab import CHECKOUT


def test_the_tutorials_commands_print_what_it_shows(python, write, needs_fault):
    needs_fault("update-overwrites-its-source")
    page = (CHECKOUT / "docs" / "tutorial.md").read_text()
    write("echo.py", re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    steps = re.findall(r"```console\n\$ (.*?)\n(.*?)```", page, re.DOTALL)
    assert len(steps) == 5
    for line, shown in steps:
        words = shlex.split(line)
        variables = dict([words.pop(0).split("=")]) if "=" in words[0] else {}
        done = python(*(["-m", *words] if words[0] == "safecast" else words[1:]), **variables)
        pattern = ".*".join(map(re.escape, shown.strip().split("...")))
        assert re.search(pattern, done.stdout + done.stderr, re.DOTALL), done.stdout + done.stderr
