#!/bin/sh
# train.sh RECORDS OUTPUT [FLAG...]: trains a new talker with the built-in voice's sizes and tokenizer.
# Further flags go to `omnijax train`, and override these.
set -eu
exec "${PYTHON:-python}" -m omnijax train --model demo --from-scratch \
  --steps 6300 --batch-size 48 --sequence-rows 448 \
  --learning-rate 2e-3 --warmup-steps 300 --decay-fraction 0.5 --dropout 0.15 \
  --loss-weights 2,4,2,1.5,1,1,0.7,0.7,0.7 \
  --no-remat --save-every 2100 --log-every 100 "$@"
