target_sources(quantkit_kernels PRIVATE
  elementwise.cpp gather.cpp map.cpp matmul.cpp nest.cpp pool.cpp resize.cpp rows.cpp)
