"""What the tests of TRL's trainers share."""

import warnings
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from unittest import mock

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from harness.models import VOCAB

_HOOKS = {
    "trl.trainer.utils": "_ChunkedLogProbFunction",
    "trl.trainer.distillation_trainer": "_chunked_divergence_loss",
    "trl.experimental.gkd.gkd_trainer:GKDTrainer": "generalized_jsd_loss",
    "trl.experimental.gold.gold_trainer:GOLDTrainer": "generalized_jsd_loss",
}


@contextmanager
def restoring_hooks():
    """Undoes any `trl.apply` inside it."""
    with ExitStack() as stack:
        for path, name in _HOOKS.items():
            with warnings.catch_warnings(action="ignore"):  # That some of them are experimental.
                owner = resolve_name(path)
            stack.enter_context(mock.patch.object(owner, name, vars(owner)[name]))
        stack.enter_context(mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True))
        yield


def ascii_tokenizer():
    """A token for each character. GOLD takes only a byte-level BPE."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((characters, _),) = to_bytes.pre_tokenize_str(bytes(range(128)).decode())
    vocabulary = dict(zip(["<pad>", "<eos>", "<unk>", *characters], range(VOCAB), strict=True))
    bpe = Tokenizer(models.BPE(vocabulary, []))
    bpe.pre_tokenizer, bpe.decoder = to_bytes, decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=bpe, pad_token="<pad>", eos_token="<eos>", chat_template=template)
