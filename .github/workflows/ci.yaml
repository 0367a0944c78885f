name: CI
on:
  push:
    branches: [main]
  pull_request:
  # Each night, with the long tests too.
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          # The upgrade test runs the released code from the history.
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo --preserve-env env "PATH=$PATH" bash .ci/run "$TARGET"
        env:
          TARGET: ${{ github.event_name == 'schedule' && 'test-all' || 'test' }}
