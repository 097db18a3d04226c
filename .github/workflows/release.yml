# For a tag such as v0.3.0, runs `make release` and attaches its files to a draft of the release.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    # A wheel needs a glibc no older than the one that it was built with.
    container: quay.io/pypa/manylinux_2_28_x86_64
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the project's version
        run: grep --fixed-strings "project(ggml-paged VERSION ${GITHUB_REF_NAME#v} " CMakeLists.txt
      - run: make release PYTHON=/opt/python/cp312-cp312/bin/python
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - name: Check that the wheel installs and runs
        run: |
          python3 -m venv env
          env/bin/pip install dist/*.whl
          env/bin/ggml-paged demo --max-tokens 8
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --draft --notes "See CHANGELOG.md."
