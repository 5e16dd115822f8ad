"""The engine against plain transformers loops, on full-size random models. It needs no Ray and downloads nothing."""
