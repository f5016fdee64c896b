"""A one-layer GPT-2 with random weights, which computes full-size logit vectors quickly."""


def write_tiny_gpt2(directory, vocabulary_size=50_257):
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=vocabulary_size)
    transformers.GPT2LMHeadModel(config).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(directory)
    return directory
