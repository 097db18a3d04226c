// Raises llama.cpp's limit on sequences. A cell takes a bit for each.
#pragma once

#if LLAMA_MAX_SEQ < 1024
#undef LLAMA_MAX_SEQ
#define LLAMA_MAX_SEQ 1024
#endif
