"""vLLM, llama.cpp and warmfleet in turn, on the same model, cores and cache memory."""
