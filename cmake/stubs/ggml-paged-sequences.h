// Under -DGGML_PAGED=OFF, llama.cpp keeps its own limit on sequences.
#pragma once
