#include "layers/gathering.h"

#include <cstring>

namespace quantkit {

void Gathering::gather(std::uint8_t* const* data, int plane, Index group, Range pixels,
                       std::uint8_t* rows) const {
  const Axis &y = window_.y, &x = window_.x;
  const Index channels = layer_.group_inputs, pixel_size = layer_.groups * channels;
  const Index input_size = window_.images * y.size * x.size * pixel_size;
  const std::uint8_t* const input = layer_.input(data, plane);
  const std::uint8_t zero_point = layer_.zero_point(plane);
  const bool joins = layer_.groups == 1 && x.dilation == 1;
  const Range interior = x.interior();
  Runs runs{.size = x.kernel * channels,
            .from_row_step = x.stride * pixel_size,
            .to_row_step = depth_,
            .from_run_step = y.dilation * x.size * pixel_size,
            .to_run_step = x.kernel * channels};

  Index column = pixels.begin % x.out, row = pixels.begin / x.out % y.out,
        image = pixels.begin / x.out / y.out;
  for (Index left = pixels.size(); left > 0; column = 0) {
    const Range ys = y.taps(row);
    const Index top = (image * y.size + y.start(row) + ys.begin * y.dilation) * x.size;
    const Index end = std::min(x.out, column + left);
    left -= end - column;
    while (column < end) {
      const Index start = (top + x.start(column)) * pixel_size + group * channels;
      // A loose copy needs every stray byte to be overwritten later, and the input to go on for long enough.
      Index count = joins && ys.size() == y.kernel && interior.contains(column)
                        ? std::min(interior.end, end) - column
                        : 0;
      const Index room = input_size - (start + (y.kernel - 1) * runs.from_run_step + runs.size + kCopySlack);
      if ((count - 1) * runs.from_row_step > room) count = room < 0 ? 0 : room / runs.from_row_step + 1;
      if (count > 0) {
        runs.from = input + start, runs.to = rows, runs.rows = count, runs.runs = y.kernel;
        dot_.copy_loosely(runs);
      } else {
        count = 1;
        const Range xs = x.taps(column);
        if (ys.size() * xs.size() < y.kernel * x.kernel) std::memset(rows, zero_point, y.kernel * runs.size);
        const Index joined = joins ? xs.size() : 1;
        for (Index run = 0; run < ys.size(); ++run) {
          for (Index tap = xs.begin; tap < xs.end; tap += joined) {
            std::memcpy(rows + (ys.begin + run) * runs.size + tap * channels,
                        input + (start + run * runs.from_run_step + tap * x.dilation * pixel_size),
                        joined * channels);
          }
        }
      }
      column += count;
      rows += count * depth_;
    }
    if (++row == y.out) row = 0, ++image;
  }
}

}  // namespace quantkit
