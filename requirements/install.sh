#!/bin/sh
# Installs zerotrain, all three engines and the test tools into the environment of the Python given.
set -eu
python=$1
here=$(dirname "$0")
install="$python -m pip install --quiet --no-compile --disable-pip-version-check"
torch=$(cat "$here/torch.txt")

echo "Installing $torch and the locked packages. This takes a few minutes."
if nvidia-smi --list-gpus 2>/dev/null | grep -q GPU; then
    $install "$torch"
else
    # The CPU build is a tenth of the size. Unless pip's own sources have it, it comes from PyTorch's.
    $install --no-deps "$torch+cpu" 2>/dev/null ||
        $install --no-deps "$torch+cpu" --index-url "${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu}"
    # The CUDA build brings its own Triton. Here it serves the kernels' tests, in its interpreter.
    $install --no-deps triton==3.7.1
fi

# The lock is complete, and --no-deps keeps ColossalAI's stale pins from downgrading torch.
$install --no-deps --requirement "$here/lock.txt" colossalai==0.5.0
$install --no-deps --editable "$here/.."

# pip would compile on one core. Some packages ship templates that are no Python, and pip passes over those too.
"$python" -W ignore -m compileall -qq -j 0 "$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" || true
