#!/bin/sh
# Makes an environment with another version of torch: other_torch.sh PYTHON VERSION FOLDER.
# It holds only torch and what that needs. All other packages are those of the PYTHON given.
# With TORCH_CPU_INDEX, as for install.sh, pip takes the CPU build from there.
set -eu
python=$1
version=$2
case $3 in /*) folder=$3 ;; *) folder=$PWD/$3 ;; esac
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

share_packages() {
    "$python" -c "$packages" >"$("$folder/bin/python" -c "$packages")/usual_environment.pth"
}

# On Linux, pip's usual build brings 3 GB of CUDA libraries. conda-forge has small CPU builds of some versions.
from_conda_forge() {
    command -v micromamba >/dev/null &&
        micromamba create --yes --quiet --no-pyc --prefix "$folder" --override-channels --channel conda-forge \
            "python=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')" \
            "pytorch=$version=cpu_generic*" >/dev/null 2>&1
}

echo "Installing torch $version into $folder."
rm -rf "$folder"
if [ -z "${TORCH_CPU_INDEX:-}" ] && from_conda_forge; then
    share_packages
else
    rm -rf "$folder"
    "$python" -m venv --without-pip "$folder"
    share_packages
    "$folder/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check --no-warn-conflicts \
        ${TORCH_CPU_INDEX:+--index-url "$TORCH_CPU_INDEX"} "torch==$version"
fi

# Otherwise the tests would quietly run on the usual torch.
"$folder/bin/python" -c "import torch; assert torch.__version__.startswith('$version'), torch.__version__"
