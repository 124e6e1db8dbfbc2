#!/usr/bin/env bash
# Usage: install-gensim.sh [PYTHON]
# Builds gensim, which the word2vec learner needs, and installs it for PYTHON (default: python3).
# It requires a C++ compiler: gensim 4.4 has no wheel for Python 3.14. In a conda environment,
# `conda install -c conda-forge gensim` is quicker.
set -euo pipefail
python=${1:-python3}
"$python" -c 'import gensim' 2> /dev/null && exit
source_directory=$(mktemp -d)
trap 'rm -rf "$source_directory"' EXIT

"$python" -m pip download --quiet --no-deps --no-binary gensim --dest "$source_directory" gensim==4.4.0
# The archive's generated C does not compile for Python 3.14. Without it, the build runs Cython.
tar -xf "$source_directory"/gensim-*.tar.gz -C "$source_directory" --strip-components 1 --exclude '*.c' --exclude '*.cpp'
# The archive lacks the Cython for its Levenshtein index, which word2vec does not use.
sed -i.old '/similarities.fastss/d' "$source_directory/setup.py"
sed -i.old '/levenshtein/d' "$source_directory/gensim/similarities/__init__.py"
"$python" -m pip install --quiet "$source_directory"
