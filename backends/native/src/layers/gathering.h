// Copies each window of a conv into one row of bytes, for channels that do not fill whole quads.
#pragma once

#include "layers/layer.h"

namespace quantkit {

class Gathering {
 public:
  // Rows are `depth` bytes apart.
  Gathering(const DotKernels& dot, const Layer& layer, const Window& window, Index depth)
      : dot_(dot), layer_(layer), window_(window), depth_(depth) {}

  // `data` are the layer's operands. Writes up to `kCopySlack` bytes past the last row.
  void gather(std::uint8_t* const* data, int plane, Index group, Range pixels, std::uint8_t* rows) const;

 private:
  const DotKernels& dot_;
  const Layer& layer_;
  const Window window_;
  const Index depth_;
};

}  // namespace quantkit
