#!/bin/sh
# run.sh TEXT SENTENCES FOLDER [FLAG...]: makes a voice from the prose in TEXT, and scores it on SENTENCES.
# Further flags go to `omnijax train`. Run it again to resume.
set -eu
here=$(dirname "$0") python=${PYTHON:-python} text=$1 sentences=$2 folder=$3
shift 3

"$python" "$here/make_speech.py" "$text" "$folder/clips"
"$python" -m omnijax prepare "$folder/clips" "$folder/records.jsonl" --model demo
"$here/train.sh" "$folder/records.jsonl" "$folder/voice" "$@"
"$python" -m omnijax eval "$sentences" --model "$folder/voice"
