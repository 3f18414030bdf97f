#!/bin/sh
# build.sh FOLDER: for ever does what a build does, with gcc, shells and short Pythons. It writes into FOLDER.
cd "$(dirname "$0")" || exit
while :; do
    for source in counted.c deep.c family.c lives.c pingpong.c sleepers.c split.c threads.c wander.c; do
        gcc -O2 -g -w -c "$source" -o "$1/$$.o"
        sh -c 'grep -c include "$0" | sort' "$source"
        /usr/bin/python3 -c 'import argparse, json, sys; print(json.dumps(open(sys.argv[1]).read().split()))' "$source"
    done
done >/dev/null
