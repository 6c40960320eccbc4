namespace geometry {
  namespace flat { float area(float2 size) { return size.x * size.y; } }
  typedef float Length;
}
using namespace geometry;
using geometry::flat::area;

enum class Turn : int { Left = -2147483647, None = 0, Right = 70000 };
struct Base { uint id; };
template <typename T, int Bias, bool Twice> struct Box : Base {
  static const int Sides = -4;
  T size;
  float weigh(float density) { return area(size) * density * (Twice ? 2 : 1) + Bias + Sides; }
};

groupshared float partial[4][8];
static int calls = 0;
RWStructuredBuffer<float> results;
cbuffer Settings { Turn turn; float2x2 shear; };

float measure(float2 size, uint id) {
  Box<float2, -7, true> box;
  box.id = id;
  box.size = mul(shear, size);
  calls += 1;
  Box<float2, 0, false> plain;
  plain.size = size;
  return box.weigh(0.5) + plain.weigh(2) + box.id;
}

[numthreads(8, 1, 1)]
void main(uint3 thread : SV_DispatchThreadID) {
  Length total = 0;
  [loop] for (uint i = 0; i < thread.y; i++) {
    total += measure(float2(i, thread.x), i);
#include "classes-step.hlsli"
  }
  GroupMemoryBarrierWithGroupSync();
  switch (turn) {
    case Turn::Left: total = -total; break;
    case Turn::Right: total += partial[0][thread.z & 7]; break;
    default: break;
  }
  results[thread.x] = total + calls;
}
