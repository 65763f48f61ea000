"""Opens the pickles of release 0.1.0, which name its private modules and hold a description of each patch."""

from torch import nn

# This module answers to their names.
MODULES = ("blocks", "loss", "patching")


class Patch:
    """Takes in a description, which is dropped: a module's patch is chosen anew when it is loaded."""


def _new_module(host: type[nn.Module], _description: Patch) -> nn.Module:
    from arcweld.integrations._transformers import select

    def patch(module: nn.Module) -> None:
        # That release left the module that makes the rotary tables plain.
        for each in module.modules():
            if each is module or type(each).__name__.endswith("RotaryEmbedding"):
                select.patch_if_possible(each)

    return select.restore_module(host, patch)


# The functions that a description names.
_attention = _causal_lm = _delta_net = _experts = _gated_norm = _gemma_layer = _layer = _mlp = _norm = Patch
_zero_centered_norm = _no_obstacle = _activation_obstacle = _attention_obstacle = _delta_net_obstacle = Patch
_experts_obstacle = _gated_norm_obstacle = _loss_obstacle = Patch
