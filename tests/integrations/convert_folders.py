"""Runs llama.cpp's converter on checkpoints that have no tokenizer: convert_folders.py LLAMA_CPP FOLDER..."""

import sys
import traceback
from pathlib import Path

source, *folders = map(Path, sys.argv[1:])
sys.path[:0] = [str(source), str(source / "gguf-py")]

import gguf  # noqa: E402
from conversion import ModelBase, get_model_class  # noqa: E402

for folder in folders:
    try:
        cls = get_model_class(ModelBase.load_hparams(folder, False)["architectures"][0])
        cls.set_vocab, cls.no_mtp = lambda self: None, True
        for name, kind in (("f32", gguf.LlamaFileType.ALL_F32), ("q8_0", gguf.LlamaFileType.MOSTLY_Q8_0)):
            cls(folder, kind, folder / f"{name}.gguf", eager=True).write()
    except Exception:
        (folder / "error.txt").write_text(traceback.format_exc())
