#!/bin/sh
# flowers.sh DATA: a submission file from an ensemble of two frozen pretrained networks.
# DATA holds train/ (one directory for each class) and test/.
set -eu
for depth in 18 50; do
    ensemblekit train "$1/train" --output "runs/resnet$depth" \
        --model "hf://timm/resnet$depth.a1_in1k" --freeze --folds 4 --image-size 160
done
ensemblekit build --members runs/resnet18 runs/resnet50 --tta horizontal
ensemblekit predict ensemble.keras "$1/test" --output submission.csv
