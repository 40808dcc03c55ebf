"""Between text and tokens, from GGUF metadata alone and with llama.cpp's ids."""
