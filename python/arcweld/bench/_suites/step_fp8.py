"""Whole training steps whose blocks' products are in FP8."""

from dataclasses import replace

from arcweld.bench._step import fp8
from arcweld.bench._step.suite import Training
from arcweld.bench._suites import step

qwen3_step_fp8, qwen3_8b_step_fp8 = (
    replace(suite, training=Training(fp8=True), shapes=suite.shapes[-1:], variants=fp8.VARIANTS)
    for suite in (step.qwen3_step, step.qwen3_8b_step)
)
