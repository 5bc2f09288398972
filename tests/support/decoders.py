"""A language model with random weights, in Transformers' own wrapper for ExecuTorch."""


def with_static_cache(cache_length, **sizes):
    """`sizes` are fields of `LlamaConfig`."""
    import transformers
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(tie_word_embeddings=True, **sizes)).eval()
    model.generation_config.use_cache, model.generation_config.cache_implementation = True, "static"
    return TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=cache_length).eval()
