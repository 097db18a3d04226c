// Raises llama.cpp's limit on sequences. The cost is one bit for each sequence in every cell.
#pragma once

#if LLAMA_MAX_SEQ < 1024
#undef LLAMA_MAX_SEQ
#define LLAMA_MAX_SEQ 1024
#endif
