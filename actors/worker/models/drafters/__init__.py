"""Draft models: EAGLE-3, MTP, the Gemma 4 assistant and the DFlash family."""
