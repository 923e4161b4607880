"""What the three examples share: a published model's files, and the command line."""

import argparse
import importlib
import json
from pathlib import Path

import parallel_ad as pad


def required(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        raise SystemExit(f"This example needs {module}: pip install '.[pretrained]'") from None


def fetch(model, name):
    """The path of one of a model's files. `model` is a folder, or a name on the Hub."""
    if Path(model).is_dir():
        return Path(model, name)
    return Path(required("huggingface_hub").hf_hub_download(model, name))


def config_of(model):
    return json.loads(fetch(model, "config.json").read_bytes())


def weights_of(model):
    return pad.load(fetch(model, "model.safetensors"))


def tokenizer_of(model):
    return required("tokenizers").Tokenizer.from_file(str(fetch(model, "tokenizer.json")))


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{number} is not positive")
    return number


def parser_for(description, model):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=model, help="a name on the Hub, or a folder")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a safetensors file for what was trained")
    return parser


def run(main):
    try:
        main()
    except OSError as error:
        raise SystemExit(f"{error}\nWithout a connection, pass a folder as --model.") from None
