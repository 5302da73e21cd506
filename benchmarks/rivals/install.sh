#!/usr/bin/env bash
# Gives each rival an environment of its own in build/rivals, where the benchmarks look for it.
# Usage: benchmarks/rivals/install.sh [tianshou] [flashbax] [torchrl] [reverb] [lerobot] [pufferlib] [dreamer]
set -euo pipefail
cd "$(dirname "$0")/../.."
[ $# -gt 0 ] || set -- tianshou flashbax torchrl reverb lerobot pufferlib dreamer
torch=torch==$(python -c 'import torch; print(torch.__version__.split("+")[0])')

for rival in "$@"; do
    venv=build/rivals/$rival
    if [ "$rival" = lerobot ]; then # it needs a newer Python, and its faster decoder this FFmpeg
        micromamba create -q -y -p "$PWD/$venv" -c conda-forge python=3.12 ffmpeg=7 pip
    else
        python -m venv "$venv"
    fi
    case $rival in
    lerobot) "$venv/bin/pip" install -q "lerobot[dataset]==0.6.1" matplotlib ;;
    pufferlib)
        "$venv/bin/pip" install -q "$torch" "numpy<2" setuptools wheel Cython
        "$venv/bin/pip" install -q --no-build-isolation pufferlib==2.0.2
        ;;
    dreamer) # only a checkout has all of its modules
        "$venv/bin/pip" install -q chex einops elements ninjax optax portal
        "$venv/bin/pip" install -q --no-deps -e \
            "git+https://github.com/danijar/dreamerv3@e3f02248693a79dc8b0ebd62c93683888ddaccfe#egg=dreamer"
        ;;
    tianshou) "$venv/bin/pip" install -q "$torch" tianshou ;;
    flashbax) "$venv/bin/pip" install -q flashbax ;;
    reverb) "$venv/bin/pip" install -q dm-reverb==0.14.0 tensorflow==2.15.1 ;; # Python 3.11 at most
    torchrl)
        "$venv/bin/pip" install -q "$torch" torchrl
        # Its priority tree loads only under the torch that it was built with, so build it again.
        site=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
        headers=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
        c++ -O3 -std=c++20 -shared -fPIC -DTORCH_EXTENSION_NAME=_torchrl "$site"/torchrl/csrc/*.cpp \
            -I"$headers" -I"$site/torch/include" -I"$site/torch/include/torch/csrc/api/include" \
            -L"$site/torch/lib" -ltorch_python -ltorch_cpu -lc10 -o "$site"/torchrl/_torchrl.*.so
        ;;
    *) echo "no rival is called $rival" >&2 && exit 2 ;;
    esac
done
