"""Build a file's tokenizer with the `tokenizers` package, which this module imports.

Transformers can too, but it chooses how to split text by the architecture, and the file names that itself.
"""

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from .file import GgufFile
from .keys import special_id

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # These are values of `token_type`.

_SUFFIX, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_MARKS, _DIGIT, _DIGITS = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
_ASIAN = r"[一-鿿㐀-䶿\x{f900}-\x{faff}぀-ヿ･-ﾟ⼀-⿟เ-໿ក-៿က-႟ꩠ-ꩿꧠ-꧿가-힯ᄀ-ᇿ]+"


def _words(digits: str, letters: str = r"\p{L}+", marks: str = _MARKS, spaces: str = _SPACES) -> str:
    return f"{_SUFFIX}|{_LEAD}{letters}|{digits}|{marks}|{spaces}"


def _cased_words(digits: str, suffix: str = f"{_SUFFIX}?", but: str = "", ends: str = r"[\r\n/]*") -> str:
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]", rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+{ends}|{_SPACES}"


# By the names in `tokenizer.ggml.pre`: the patterns that split text into words, one after the other.
_SPLITS = {
    "gpt-2 mpt olmo exaone4 mellum granite-docling": [_GPT2],
    "refact starcoder command-r smollm exaone mellum2": [_DIGIT, _GPT2],
    "llama3 llama-v3 llama-bpe lfm2 dbrx smaug-bpe glm4 glm5 chatglm-bpe": [_words(_DIGITS)],
    "qwen2 deepseek-r1-qwen hunyuan solar-open": [_words(_DIGIT)],
    "qwen35": [_words(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")],
    "laguna": [r"[^\n]+|\n+", _words(_DIGIT)],
    "exaone-moe": [
        _words(_DIGIT, r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", r" ?[^\s\p{L}\p{N}]+[\r\n/]?", r"\s*[\r\n]|\s+(?!\S)|\s+")
    ],
    "gpt-4o llama4 minimax-m2": [_cased_words(_DIGITS)],
    "tiny_aya cohere2moe": [r"\d{1,3}(?=(?:\d{3})*\b)", _cased_words(_DIGITS)],
    "tekken pixtral": [_cased_words(_DIGIT, suffix="")],
    "kimi-k2": [r"\p{Han}+|" + _cased_words(_DIGITS, but=r"&&[^\p{Han}]", ends=r"[\r\n]*")],
    "deepseek-v3 hunyuan-dense": [_DIGITS, "[一-龥぀-ヿ]+", _DEEPSEEK],
    "afmoe": [_THOUSANDS, _ASIAN, _DEEPSEEK],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", _DIGIT],
    "deepseek-llm": [
        r"[\r\n]",
        r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
        r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
        r"\s+\z",
        "[一-龥ࠀ-一가-퟿]+",
        r"\p{N}+",
    ],
}
_PATTERNS = {name: patterns for names, patterns in _SPLITS.items() for name in names.split()}
_STARTS_WITH_BOS = ("llama3", "llama-v3", "llama-bpe", "lfm2", "tekken", "pixtral")  # unless the file says otherwise
_KEEPS_WHOLE_WORDS = (*_STARTS_WITH_BOS, "glm4", "glm5")  # A word that is a token is not merged from its bytes.

# Files name one token that ends a text. Like llama.cpp, we know those that end a turn by their spelling.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
)


def end_ids(file: GgufFile) -> list[int]:
    """Return the ids of the tokens that end generation."""
    ids = {token: id for id, token in enumerate(file.get("tokenizer.ggml.tokens", list, [])) if token in _ENDS}
    if "<|call|>" in ids or "<|calls|>" in ids:  # There it only ends the model's reasoning.
        ids.pop("<|end|>", None)
    named = [special_id(file, name) for name in ("eos", "eot", "eom")]
    return [id for id in dict.fromkeys([*named, *ids.values()]) if id is not None]


def tokenizer_of(file: GgufFile) -> tuple[Tokenizer, dict[str, object]]:
    """Return the tokenizer, and the keywords that a Transformers tokenizer takes beside it."""
    model, tokens = file.get("tokenizer.ggml.model", str), file.get("tokenizer.ggml.tokens", list)
    ids = {token: id for id, token in enumerate(tokens)}
    names = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}
    found = {name: special_id(file, key) for name, key in names.items()}
    special = {name: tokens[id] for name, id in found.items() if id is not None and id < len(tokens)}
    if model == "gpt2":
        tokenizer = _byte_level(file, ids)
    elif model in ("llama", "gemma4"):
        tokenizer = _sentencepiece(file, ids, special.get("unk"))
    else:
        raise ValueError(f"{file.name} has a tokenizer of the kind {model!r}; expected gpt2, llama or gemma4")
    kinds = zip(tokens, file.get("tokenizer.ggml.token_type", list, []), strict=False)
    whole = [(token, kind) for token, kind in kinds if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)]
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=kind != _USER_DEFINED) for token, kind in whole])
    usual = model != "gpt2" or file.get("tokenizer.ggml.pre", str) in _STARTS_WITH_BOS
    added = [
        name
        for name in ("bos", "eos")
        if name in special and file.get(f"tokenizer.ggml.add_{name}_token", bool, usual and name == "bos")
    ]
    before, after = (["bos"] * ("bos" in added), ["eos"] * ("eos" in added))
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[{"id": name, "ids": [ids[special[name]]], "tokens": [special[name]]} for name in added],
    )
    keywords = {f"{name}_token": token for name, token in special.items()}
    return tokenizer, keywords | {"chat_template": file.get("tokenizer.chat_template", str, None)}


def _merges(file: GgufFile) -> list[tuple[str, str]]:
    merges = file.get("tokenizer.ggml.merges", list)
    return [(merge[: (space := merge.index(" ", 1))], merge[space + 1 :]) for merge in merges]


def _byte_level(file: GgufFile, ids: dict[str, int]) -> Tokenizer:
    if (name := file.get("tokenizer.ggml.pre", str)) not in _PATTERNS:
        raise ValueError(f"{file.name} has the pre-tokenizer {name!r}; expected one of {', '.join(sorted(_PATTERNS))}")
    tokenizer = Tokenizer(BPE(ids, _merges(file), ignore_merges=name in _KEEPS_WHOLE_WORDS))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _PATTERNS[name]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, as_bytes]), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(file: GgufFile, ids: dict[str, int], unknown: str | None) -> Tokenizer:
    if "tokenizer.ggml.merges" in file.metadata:
        merges = _merges(file)
    else:  # SentencePiece joins the neighbours that make the token of the highest score.
        scores = file.get("tokenizer.ggml.scores", list)
        ranked = sorted(ids, key=lambda token: -scores[ids[token]])
        cuts = ((token[:cut], token[cut:]) for token in ranked for cut in range(len(token) - 1, 0, -1))
        merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    tokenizer = Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    spaced = file.get("tokenizer.ggml.add_space_prefix", bool, True)
    tokenizer.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * spaced, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", left=1)] * spaced])
    return tokenizer
