"""Write a trained model as ONNX with a dynamic batch, checked against onnxruntime."""

import argparse

from ..training import export
from ._options import add_folder, model

EXAMPLE = "fastctr export run --out model.onnx"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)
    parser.add_argument("--out", metavar="FILE", help="default: DIR/model.onnx")


def run(args: argparse.Namespace) -> int:
    print(export(args.folder, args.out, model=model(args)))
    return 0
