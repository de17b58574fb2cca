// The kernels of batch1.gk, one thread to an iteration. Nothing is tuned.
#define K extern "C" __global__ void
#define R __restrict__
#define X (int)(blockIdx.x * blockDim.x + threadIdx.x)
#define Y (int)(blockIdx.y * blockDim.y + threadIdx.y)

__device__ float normal_cdf(float x) { return 0.5f * erfcf(-x * 0.70710678f); }

K black_scholes(const float* R spot, const float* R strike, const float* R years, float* R call,
                float* R put, float rate, float vol, int n) {
  int i = X;
  if (i >= n) return;
  float spread = vol * sqrtf(years[i]);
  float d1 = (logf(spot[i] / strike[i]) + (rate + 0.5f * vol * vol) * years[i]) / spread;
  float discounted = strike[i] * expf(-rate * years[i]);
  float c = spot[i] * normal_cdf(d1) - discounted * normal_cdf(d1 - spread);
  call[i] = c;
  put[i] = c - spot[i] + discounted;
}

K sobel(const unsigned char* R image, unsigned char* R edges, int h, int w) {
  int j = X, i = Y;
  if (i < 1 || j < 1 || i >= h - 1 || j >= w - 1) return;
  const unsigned char* p = image + i * w + j;
  int gx = p[1 - w] + 2 * p[1] + p[1 + w] - p[-1 - w] - 2 * p[-1] - p[w - 1];
  int gy = p[w - 1] + 2 * p[w] + p[w + 1] - p[-w - 1] - 2 * p[-w] - p[1 - w];
  edges[i * w + j] = min((abs(gx) + abs(gy)) / 4, 255);
}

K pagerank(const int* R source, const int* R target, const int* R degree, const float* R rank,
           float* R next, int e) {
  int k = X;
  if (k < e) atomicAdd(&next[target[k]], 0.85f * rank[source[k]] / degree[source[k]]);
}

K lennard_jones(const float* R x, const int* R neighbours, float* R force, float box, float cutoff,
                int n, int m) {
  int i = X;
  if (i >= n) return;
  float f[3] = {};
  for (int k = 0; k < m; k++) {
    int j = neighbours[i * m + k];
    float d[3], r2 = 0;
    for (int c = 0; c < 3; c++) {
      d[c] = x[3 * i + c] - x[3 * j + c];
      d[c] -= box * rintf(d[c] / box);
      r2 += d[c] * d[c];
    }
    if (r2 < cutoff * cutoff) {
      float s = 1 / (r2 * r2 * r2), pull = 24 * s * (2 * s - 1) / r2;
      for (int c = 0; c < 3; c++) f[c] += pull * d[c];
    }
  }
  for (int c = 0; c < 3; c++) force[3 * i + c] = f[c];
}

K pathfinder(const int* R row, const int* R cost, int* R next, int n) {
  int j = X;
  if (j < n) next[j] = row[j] + min(min(cost[max(j - 1, 0)], cost[j]), cost[min(j + 1, n - 1)]);
}

__device__ unsigned xorshift(unsigned x) {
  x ^= x << 13;
  x ^= x >> 17;
  return x ^ (x << 5);
}

K asian_option(const unsigned* R seeds, int steps, float strike, float drift, float vol,
               float* R payoff, int n) {
  int i = X;
  if (i >= n) return;
  unsigned state = seeds[i];
  float price = 1, average = 0;
  for (int t = 0; t < steps; t++) {
    state = xorshift(state);
    float u = ((state >> 8) + 1) / 16777216.f;
    state = xorshift(state);
    float v = (state >> 8) / 16777216.f;
    price *= expf(drift + vol * sqrtf(-2 * logf(u)) * cosf(6.2831853f * v));
    average += price;
  }
  payoff[i] = fmaxf(average / steps - strike, 0.f);
}

K max_pool(const float* R x, float* R y, int size, int stride, int h, int w, int p, int q) {
  int j = X, i = Y, plane = blockIdx.z;
  if (i >= p || j >= q) return;
  float top = -3.4e38f;
  for (int a = 0; a < size; a++)
    for (int b = 0; b < size; b++)
      top = fmaxf(top, x[(plane * h + i * stride + a) * w + j * stride + b]);
  y[(plane * p + i) * q + j] = top;
}

#define LONGEST 128

K smith_waterman(const unsigned char* R reads, const unsigned char* R genes, int* R score, int n,
                 int a, int b) {
  int p = X;
  if (p >= n) return;
  int row[LONGEST + 1], best = 0;
  for (int j = 0; j <= b; j++) row[j] = 0;
  for (int i = 0; i < a; i++) {
    int diagonal = 0;
    for (int j = 0; j < b; j++) {
      int match = reads[p * a + i] == genes[p * b + j] ? 2 : -1;
      int h = max(max(0, diagonal + match), max(row[j] - 1, row[j + 1] - 1));
      diagonal = row[j + 1];
      row[j + 1] = h;
      best = max(best, h);
    }
  }
  score[p] = best;
}

K fir(const float2* R x, const float* R taps, float2* R y, int step, int k, int m) {
  int i = X;
  if (i >= m) return;
  float2 total = {0, 0};
  for (int t = 0; t < k; t++) {
    float2 z = x[i * step + t];
    total.x += taps[t] * z.x;
    total.y += taps[t] * z.y;
  }
  y[i] = total;
}
