#!/usr/bin/env bash
# Cross-compiles the CPU library for aarch64 with setup.py, and runs pytest on it under qemu-user, with the
# arguments given. It needs Debian or Ubuntu with g++-aarch64-linux-gnu, qemu-user and ninja, and no root.
# The first run puts an aarch64 Python and torch in build/aarch64.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/build/aarch64
root=$work/root
unset PYTHONDONTWRITEBYTECODE  # or every run compiles the standard library again, under emulation

if [[ ! -e $work/fetched ]]; then
  mkdir -p "$work"/apt/{lists,archives}/partial "$root"
  touch "$work/apt/status"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$work/apt"
    -o Dir::State::status="$work/apt/status" -o Dir::Cache="$work/apt")
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libstdc++6
  for package in "$work"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
  version=$(readlink "$root/usr/bin/python3")
  "${PYTHON:-python3}" -m pip install --quiet --upgrade --target "$work/site" --only-binary :all: \
    --python-version "${version#python}" --platform=manylinux{2014,_2_{18,25,27,28}}_aarch64 \
    "${TORCH:-torch}" numpy pybind11 pytest
  touch "$work/fetched"
fi

# qemu would show the host's /proc/cpuinfo, on which torch crashes. This is a Neoverse N1's.
mkdir -p "$root/proc"
for ((core = 0; core < $(nproc --all); ++core)); do
  printf '%s\t: %s\n' processor $core Features "fp asimd atomics" "CPU implementer" 0x41 "CPU architecture" 8 \
    "CPU variant" 0x0 "CPU part" 0xd0c "CPU revision" 3
  echo
done >"$root/proc/cpuinfo"

# Programs that this Python starts, the compiler among them, run natively.
python=(qemu-aarch64 -cpu neoverse-n1 -L "$root" -E PYTHONPATH="$work/site" "$root/usr/bin/python3")
CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ FASTCTR_CUDA=0 \
  CPPFLAGS="-I$root/usr/include/$(readlink "$root/usr/bin/python3") -idirafter $root/usr/include" \
  "${python[@]}" setup.py --quiet build --build-lib "$work/lib" build_ext --build-temp "$work/temp"
"${python[@]}" -m pytest --quiet --library-in="$work/lib" "$@"
