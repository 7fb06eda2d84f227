# Looks for the faults of the newest releases each night, and keeps what it finds.
# requirements.txt names safecast.
name: hunt
on:
  schedule:
    - cron: "0 3 * * *"
  workflow_dispatch:

jobs:
  hunt:
    strategy:
      fail-fast: false
      matrix:
        framework: [jax, torch]
        shard: [1, 2]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt && pip install --upgrade ${{ matrix.framework }}
      - run: safecast check
      - if: ${{ !cancelled() }}
        run: >-
          safecast hunt --framework ${{ matrix.framework }} --seed ${{ github.run_number }}
          --shard ${{ matrix.shard }}/2 --jobs 2 --budget 3000 --out hunt
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: hunt-${{ matrix.framework }}-${{ matrix.shard }}
          path: hunt
