"""Logistic regression on scikit-learn's digits, with each client: python experiments/digits.py"""

import argparse
from functools import partial

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.functional import cross_entropy

from forge.ethyr.torch.client import ServerOptimizer, SyncedModel, launch, shared_tensor, sync_all

PIXELS, CLASSES, BATCH, RATE = 64, 10, 32, 0.5


def synced_model(batches):
    model = SyncedModel(nn.Linear(PIXELS, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for images, labels in batches:
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
        model.sync()
    return model


def shared_tensors(batches):
    weight = shared_tensor(torch.zeros(PIXELS, CLASSES))
    bias = shared_tensor(torch.zeros(CLASSES))
    for images, labels in batches:
        error = ((images @ weight + bias).softmax(1) - torch.eye(CLASSES)[labels]) / len(labels)
        weight -= RATE * images.T @ error
        bias -= RATE * error.sum(0)
        sync_all()
    return lambda images: images @ weight + bias


def server_optimizer(batches):
    model = nn.Linear(PIXELS, CLASSES)
    optimizer = ServerOptimizer(model.parameters(), "adam", lr=0.02)
    for images, labels in batches:
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model


CLIENTS = {
    "SyncedModel": synced_model,
    "shared_tensor": shared_tensors,
    "ServerOptimizer": server_optimizer,
}


def shuffled(images, labels, epochs):
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).split(BATCH):
            yield images[rows], labels[rows]


def work(data, epochs, worker):
    """Train on this worker's share with each client, and return the test accuracies."""
    images, test_images, labels, test_labels = data
    share, accuracies = slice(worker.index, None, worker.count), {}
    for name, train in CLIENTS.items():
        model = train(shuffled(images[share], labels[share], epochs))
        worker.barrier()  # Shares can differ by a batch.
        accuracies[name] = (model(test_images).argmax(1) == test_labels).float().mean().item()
    return accuracies


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--backend", choices=["inline", "process", "ray"], default="process")
    parser.add_argument("--ray-address")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="For the split and the training.")
    args = parser.parse_args(argv)

    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(
        (images / 16).astype("float32"), labels, stratify=labels, random_state=args.seed
    )
    data = [torch.from_numpy(part) for part in parts]
    torch.manual_seed(args.seed)
    accuracies, *_ = launch(
        partial(work, data, args.epochs), args.workers, args.backend, ray_address=args.ray_address
    )
    for name, accuracy in accuracies.items():
        print(f"{name}: {accuracy:.1%} of {len(data[1])} test images")
    return accuracies


if __name__ == "__main__":
    main()
