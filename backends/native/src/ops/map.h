// Applies a function to operands of one shape and any strides. A stride of 0 broadcasts, and operands in
// different layouts make the op a layout change as well.
#pragma once

#include "kernel.h"

namespace quantkit {

class Map final : public Kernel {
 public:
  // `item_sizes` are the output's and then each input's. Without a `row`, the one input is copied.
  Map(const Microkernels& micro, MapRow* row, std::vector<Index> item_sizes, Scalars given = {},
      std::vector<Byte> table = {})
      : micro(micro), row(row), item_sizes(std::move(item_sizes)), scalars(given), table_(std::move(table)) {
    scalars.table = table_.data();
  }

  std::unique_ptr<Step> bind(const Operands&, const Attributes&, int threads) const override;

  const Microkernels& micro;
  MapRow* const row;
  const std::vector<Index> item_sizes;
  Scalars scalars;

 private:
  const std::vector<Byte> table_;
};

}  // namespace quantkit
