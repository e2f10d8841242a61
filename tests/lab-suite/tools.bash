# shellcheck shell=bash
# Makes the programs of scripts/unpack-lab-tools available. They live under $TOOLS.

TOOLS=${IBLAB_CACHE:-$HOME/.cache/iblab}/tools
[[ -e $TOOLS/unpacked ]] || { echo "run scripts/unpack-lab-tools first" >&2; exit 1; }
export PATH=$PATH:$TOOLS/usr/sbin:$TOOLS/sbin:$TOOLS/usr/bin:$TOOLS/bin
export LD_LIBRARY_PATH=$TOOLS/usr/lib/x86_64-linux-gnu:$TOOLS/lib/x86_64-linux-gnu
