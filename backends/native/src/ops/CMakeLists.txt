target_sources(quantkit_kernels PRIVATE elementwise.cpp pool.cpp)
