# Builds and tries the wheels. pyproject.toml has cibuildwheel's settings.
name: wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheels:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: linux-x86_64, runner: ubuntu-24.04, torch: cpu }
          - { name: linux-aarch64, runner: ubuntu-24.04-arm, torch: cpu }
          - { name: macos-arm64, runner: macos-15, torch: cpu }
          # These images have nvcc.
          - { name: cuda12, runner: ubuntu-24.04, torch: cu128, image: "pytorch/manylinux2_28-builder:cuda12.8" }
          - { name: cuda13, runner: ubuntu-24.04, torch: cu130, image: "pytorch/manylinux2_28-builder:cuda13.0" }
    env:
      TORCH_BACKEND: ${{ matrix.torch }}
      FASTCTR_CUDA: ${{ matrix.image && '1' || '0' }}
      CIBW_MANYLINUX_X86_64_IMAGE: ${{ matrix.image || 'manylinux_2_28' }}
    steps:
      - name: Make room for CUDA
        if: matrix.image
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install "cibuildwheel>=4.4,<5"
      - run: python -m cibuildwheel --output-dir dist
      # The CPU and CUDA wheels have the same file names, so each kind is an artifact of its own.
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist/*.whl
          if-no-files-found: error
