# Guards a project's tests, and fails early if a known fault is left open on the runner.
# requirements.txt names safecast, beside the project's own jax and pytest.
name: tests
on: [push, pull_request]

jobs:
  test:
    strategy:
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-14]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - run: safecast doctor
      - run: safecast check
      - run: pytest --safecast
