"""Models of transformers that need no download."""

import pytest
import torch

WORDS = ["<pad>", "<end>", "<unknown>", *"abcdefgh"]


def save_tiny(folder, kind, auto_class=None):
    """A model with random weights and its tokenizer, as a download would leave them."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unknown>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.2, bos_token_id=1, eos_token_id=1)
    config.num_labels = 1
    auto_class = auto_class or ("AutoModelForCausalLM" if kind == "gpt2" else "AutoModel")
    model = getattr(transformers, auto_class).from_config(config)
    model.save_pretrained(folder)
    return model.eval(), tokenizer
