target_sources(quantkit_kernels PRIVATE
  attention.cpp elementwise.cpp gather.cpp map.cpp masks.cpp matmul.cpp nest.cpp pool.cpp product.cpp
  causal_attention.cpp group_norm.cpp resize.cpp rotary.cpp rows.cpp split.cpp)
