# The tests compile llama.cpp without optimisation, to save time. The projects that compute include this.
add_compile_options(-O2)
