# The tests compile llama.cpp without optimisation, which halves a build's time. The projects that compute include this.
add_compile_options(-O2)
