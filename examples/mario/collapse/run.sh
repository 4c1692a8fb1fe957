#!/usr/bin/env bash
# Does a KL term or an entropy bonus make the run collapse? Run it from the repository's root.
set -euo pipefail
here=$(dirname "$0")

python3 "$here/small_model.py" runs/small/random
halfbyte play --episodes 200 --history 0 >runs/small/games.jsonl
halfbyte train "$here/sft.toml"
for seed in 0 1 2; do
  halfbyte train "$here/rl.toml" seed=$seed out=runs/collapse/default-$seed
  for term in kl_coef=0.01 kl_coef=1 entropy_coef=0.001 entropy_coef=0.1; do
    halfbyte train "$here/rl.toml" seed=$seed rl.$term out=runs/collapse/${term/_coef=/-}-$seed
  done
done
halfbyte report runs/collapse
