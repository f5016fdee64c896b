"""Randomly initialized Llama models with the shapes of pretrained models, built without network access."""

import json
from importlib.resources import files

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SHAPE_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
MODEL_SHAPES = {
    "tiny": (16_384, 32, 64, 2, 4, 2),
    "135m": (49_152, 576, 1536, 30, 9, 3),  # SmolLM2-135M
    "8b": (128_256, 4096, 14_336, 32, 32, 8),  # Llama 3 8B
}
LOGIT_STANDARD_DEVIATION = 2.5
EOS_TOKEN = "<end>"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}\n{{ message.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)
PROMPT_TRAINING_TEXT = (
    "\nuser\nassistant\nWrite each code as shown, then any one noun at random. A random thing from the box"
    " Now write me a story: and then they all began to move toward towards"
    " A B C D E F G H I J K L M N O P Q R S T U V W X Y Z"
)


def build_llama_config(shape_name, **overrides):
    """Return the configuration of a bfloat16 model with the dimensions `MODEL_SHAPES[shape_name]`."""
    dimensions = dict(zip(SHAPE_FIELDS, MODEL_SHAPES[shape_name], strict=True)) | overrides
    return transformers.LlamaConfig(
        **dimensions,
        initializer_range=dimensions["hidden_size"] ** -0.5,
        max_position_embeddings=8192,
        bos_token_id=0,
        eos_token_id=0,
        dtype=torch.bfloat16,
    )


def train_tokenizer(vocab_size):
    """Return a byte-level BPE tokenizer with about one token per word of the built-in prefixes.

    Unreachable placeholder tokens extend the vocabulary to `vocab_size`, so that every token ID decodes to text.
    """
    corpus = files("markprobe_probe.experiments").joinpath("prefixes.txt").read_text(encoding="utf-8").splitlines()
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[EOS_TOKEN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*corpus, PROMPT_TRAINING_TEXT], trainer)
    bpe_state = json.loads(tokenizer.to_str())["model"]
    vocabulary = bpe_state["vocab"] | {f"Ġw{index}": index for index in range(len(bpe_state["vocab"]), vocab_size)}
    tokenizer.model = models.BPE(vocabulary, [tuple(merge) for merge in bpe_state["merges"]])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=EOS_TOKEN, chat_template=CHAT_TEMPLATE
    )


@torch.no_grad()
def save_random_model(directory, shape_name, device, **overrides):
    """Save a seeded model and its tokenizer in `directory`, and return the model on `device`."""
    transformers.logging.disable_progress_bar()
    config = build_llama_config(shape_name, **overrides)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    # As in a trained model, logits have a high variance, and are correlated between contexts.
    embeddings = model.get_input_embeddings().weight
    embeddings.normal_(std=0.02).add_(torch.randn_like(embeddings[0]))
    model.lm_head.weight.normal_(std=LOGIT_STANDARD_DEVIATION / config.hidden_size**0.5)
    model.save_pretrained(directory)
    train_tokenizer(config.vocab_size).save_pretrained(directory)
    return model
