"""Fine-tune timm's MobileNetV3 and print its test accuracy as JSON: timm_job.py TRAIN TEST.

Ten epochs at 224 px with AdamW, a one-cycle schedule, label smoothing, flips, and small affine and
brightness changes. The images are decoded once.
"""

import json
import sys

import timm
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

EPOCHS = 10
BATCH_SIZE = 32
LEARNING_RATE = 1e-3


def load_split(directory):
    transform = v2.Compose([v2.Resize((224, 224)), v2.PILToTensor()])
    images, labels = zip(*ImageFolder(directory, transform))
    return torch.stack(images), torch.tensor(labels)


def main(train_directory, test_directory):
    torch.manual_seed(0)
    images, labels = load_split(train_directory)
    model = timm.create_model(
        "mobilenetv3_large_100.ra_in1k", pretrained=True, num_classes=int(labels.max()) + 1
    ).to(memory_format=torch.channels_last)
    normalize = v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    augment = v2.Compose(
        [
            v2.RandomHorizontalFlip(),
            v2.RandomAffine(10, translate=(0.05, 0.05), scale=(0.9, 1.1)),
            v2.ColorJitter(brightness=0.1),
        ]
    )

    def compute_logits(batch):
        return model(normalize(batch / 255).contiguous(memory_format=torch.channels_last))

    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    step_count = len(images) // BATCH_SIZE
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, total_steps=EPOCHS * step_count, pct_start=0.1
    )
    for _ in range(EPOCHS):
        for indices in torch.randperm(len(images)).split(BATCH_SIZE)[:step_count]:
            logits = compute_logits(torch.stack([augment(image) for image in images[indices]]))
            loss = torch.nn.functional.cross_entropy(logits, labels[indices], label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()

    model.eval()
    images, labels = load_split(test_directory)
    with torch.inference_mode():
        logits = torch.cat([compute_logits(batch) for batch in images.split(BATCH_SIZE)])
    print(json.dumps({"accuracy": (logits.argmax(1) == labels).float().mean().item()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
