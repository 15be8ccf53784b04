#!/bin/bash
# Cross-compiles the CPU extension for 64-bit Arm, and runs pytest on it under qemu: under_qemu.sh VENV PYTEST_ARGUMENTS
# It needs Debian 12 with qemu-user and g++-aarch64-linux-gnu, and downloads about 5 GB into VENV/arm.
set -euo pipefail
venv=$(realpath "$1") arm=$(realpath "$1")/arm build=$PWD/build/arm
shift

if [ ! -x "$arm/python" ]; then
    mkdir -p "$arm"/{lists/partial,debs}
    apt=(apt-get -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 "-oDir::State::Lists=$arm/lists")
    "${apt[@]}" update
    (cd "$arm/debs" && "${apt[@]}" download python3.11-minimal libpython3.11-{minimal,stdlib,dev} libc6 libgcc-s1 \
        libstdc++6 libgomp1 zlib1g libexpat1 libssl3 libffi8 libbz2-1.0 liblzma5 libsqlite3-0 libuuid1 libcrypt1)
    for package in "$arm"/debs/*.deb; do dpkg -x "$package" "$arm/root"; done
    "$venv/bin/pip" install --only-binary :all: --python-version 3.11 --target "$arm/site" \
        --platform=manylinux{2014,_2_{17..34}}_aarch64 -r requirements/arm.txt

    # torch crashes unless these files describe an Arm CPU. qemu looks for every path under its root first.
    identity=$arm/root/sys/devices/system/cpu/cpu0/regs/identification
    mkdir -p "$identity" "$arm/root/proc"
    echo 0x00000000414fd0c1 > "$identity/midr_el1"
    for cpu in $(seq 0 $(($(nproc --all) - 1))); do
        printf '%s\n' "processor : $cpu" "Features : fp asimd fphp asimdhp asimdrdm asimddp" "CPU implementer : 0x41" \
            "CPU architecture: 8" "CPU variant : 0x4" "CPU part : 0xd0c" "CPU revision : 1" ""
    done > "$arm/root/proc/cpuinfo"
    printf '#!/bin/sh\nPYTHONPATH=%s exec qemu-aarch64 -cpu neoverse-n1 -L %s %s "$@"\n' \
        "$arm/site" "$arm/root" "$arm/root/usr/bin/python3.11" > "$arm/python"
    chmod +x "$arm/python"
fi

rm -rf "$build/src" && mkdir -p "$build" && cp -R src "$build"
"$venv/bin/cmake" -S . -B "$build" -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $arm/root/usr/include" \
    -DPython_EXECUTABLE="$arm/python" -DPython_INCLUDE_DIR="$arm/root/usr/include/python3.11"
"$venv/bin/cmake" --build "$build" --parallel 2
"$venv/bin/cmake" --install "$build" --prefix "$build/src"
OMP_NUM_THREADS=1 "$arm/python" -m pytest -o pythonpath="$build/src tests" "$@"
