"""Every MoE architecture of Transformers, with what `enable` fuses of it. Run this to rewrite the docs' table."""

import re
from pathlib import Path
from typing import NamedTuple

EXPERTS_ONLY, NO_SHARED, WHOLE = ("experts",), ("router", "experts"), ("router", "experts", "shared expert")
DOC = Path(__file__).parents[2] / "docs" / "transformers.md"


class Row(NamedTuple):
    parts: tuple[str, ...]
    note: str
    model_types: str


# A model type is that of the config which builds the MoE layers, in the newest release that the tests pin.
ROWS = [
    Row(
        WHOLE,
        "",
        """afmoe aria_text axk1 bailing_hybrid cohere2_moe deepseek_ocr2_text deepseek_v2 deepseek_v3 deepseek_v32
        deepseek_v4 dots1 dots3_note_text ernie4_5_moe exaone_moe flint glm4_moe glm4_moe_lite glm4v_moe_text
        glm5_next_text glm_moe_dsa hunyuan_v1_moe hy_v3 inkling_text kimi_linear kolibri1 kolibri1_1 laguna lara_mini
        llama4_text minicpm5_moe minimax_m3_vl_text mistral4 mistral_large4_text nemotron_h qwen2_moe qwen3_5_moe_text
        qwen3_next qwen4_exp_text qwen4_moe_text solar_open step3p5 unlimited_ocr_text""",
    ),
    Row(
        NO_SHARED,
        "The block has no shared expert",
        """beam dbrx ernie4_5_vl_moe_text flex_olmo gpt_oss granitemoe granitemoe_swa granitemoehybrid granitemoeshared
        inkling2_loop_text inkling2_text jamba longcat_flash mellum mimo_v2_flash minimax minimax_m2 mixtral
        muse_spark_text olmoe openai_privacy_filter qwen3_moe qwen3_omni_moe_text qwen3_vl_moe_text""",
    ),
    Row(NO_SHARED, "The shared expert has another activation, or a norm", "ergo hy_v4 hy_v4_vl_text"),
    Row(EXPERTS_ONLY, "The router is not one that `Routing` describes", "axk2 lfm2_moe phimoe zaya"),
    Row(EXPERTS_ONLY, "The router and the experts get different inputs", "diffusion_gemma_text gemma4_text"),
    Row(
        (), "The experts take no `experts_implementation`", "doge jetmoe nllb-moe switch_transformers vitpose_backbone"
    ),
]
PARTS = {model_type: row.parts for row in ROWS for model_type in row.model_types.split()}


def with_table(doc):
    lines = ["| Fused | Why no more | `model_type` |", "|---|---|---|"]
    for parts, note, names in ROWS:
        fused = ", ".join(parts).capitalize() or "Nothing"
        lines.append(f"| {fused} | {note} | {', '.join(f'`{name}`' for name in names.split())} |")
    before, after = re.split(r"(?m)^\| Fused \| Why no more .*\n(?:\|.*\n)*", doc)
    return before + "\n".join(lines) + "\n" + after


if __name__ == "__main__":
    DOC.write_text(with_table(DOC.read_text()))
