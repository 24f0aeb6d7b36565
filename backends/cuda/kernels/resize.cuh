// Nearest and linear resampling of channels-last images, of either width. The host lists where each output
// lies on each axis.
#pragma once

#include "geometry.cuh"

// An output lies `weight` of the way from input `low` to the next. For nearest, that is 0.
struct alignas(8) Between {
  int low;
  float weight;
};

struct Resampling {
  const void* x;
  void* out;
  const Between* z_places;
  const Between* y_places;
  const Between* x_places;
  Geometry geometry;  // With strides of 1 and no padding, so a window's corner is the output's position.
};

template <int N, class Sample>
Run<float, N> interpolate(Between place, Sample sample) {
  auto v = sample(place.low);
  if (place.weight != 0) {
    const auto high = sample(place.low + 1);
    for (int i = 0; i < N; ++i) v.at[i] = fmaf(high.at[i] - v.at[i], place.weight, v.at[i]);
  }
  return v;
}

// A thread takes N channels. centered(offset of a pixel, channel, count) reads them.
template <int N, class Arguments, class Centered>
void resample(const Arguments& args, Centered centered) {
  const Resampling& images = args.images;
  const Geometry& geometry = images.geometry;
  const int runs = ceil_div(geometry.channels, N), pixel = thread_in_grid() / runs;
  if (pixel >= geometry.pixels) return;
  const int channel = thread_in_grid() % runs * N, count = geometry.channels - channel;
  const Corner corner = geometry.corner(pixel);

  const auto read = [&](Point p) { return centered(geometry.offset(corner.image, p), channel, count); };
  auto v = interpolate<N>(images.z_places[corner.at.z], [&](int z) {
    return interpolate<N>(images.y_places[corner.at.y], [&](int y) {
      return interpolate<N>(images.x_places[corner.at.x], [&](int x) { return read({z, y, x}); });
    });
  });
  for (float& value : v.at) value *= args.decoder.multiplier;
  args.encoder.write(images.out, pixel * geometry.channels + channel, v, count);
}
