// The kernels of batch3.gk, one thread to an iteration. Nothing is tuned.
#define K extern "C" __global__ void
#define R __restrict__
#define X (int)(blockIdx.x * blockDim.x + threadIdx.x)
#define Y (int)(blockIdx.y * blockDim.y + threadIdx.y)

K rotate(const float* R image, float* R out, float angle, int h, int w, int channels) {
  int j = X, i = Y;
  if (i >= h || j >= w) return;
  float di = i - h / 2, dj = j - w / 2;
  float y = cosf(angle) * di - sinf(angle) * dj + h / 2;
  float x = sinf(angle) * di + cosf(angle) * dj + w / 2;
  int a = floorf(y), b = floorf(x);
  float s = y - a, t = x - b;
  for (int c = 0; c < channels; c++) {
    float value = 0;
    if (a >= 0 && a < h - 1 && b >= 0 && b < w - 1) {
      const float *top = image + (a * w + b) * channels + c, *bottom = top + w * channels;
      value = (1 - s) * ((1 - t) * top[0] + t * top[channels]) +
              s * ((1 - t) * bottom[0] + t * bottom[channels]);
    }
    out[(i * w + j) * channels + c] = value;
  }
}

K count_triangles(const int* R start, const int* R neighbour, int* R triangles, int n) {
  int u = X;
  if (u >= n) return;
  int count = 0;
  for (int k = start[u]; k < start[u + 1]; k++) {
    int v = neighbour[k], a = start[u], b = start[v];
    while (a < start[u + 1] && b < start[v + 1]) {
      int x = neighbour[a], y = neighbour[b];
      if (x == y) count++;
      if (x <= y) a++;
      if (y <= x) b++;
    }
  }
  triangles[u] = count;
}

K bond_yield(const double* R price, const double* R coupon, const int* R periods, double* R rate,
             int n) {
  int i = X;
  if (i >= n) return;
  double y = coupon[i];
  for (int attempt = 0; attempt < 50; attempt++) {
    double value = 0, slope = 0, discount = 1;
    for (int t = 1; t <= periods[i]; t++) {
      discount /= 1 + y;
      double cash = coupon[i] + (t == periods[i] ? 1 : 0);
      value += cash * discount;
      slope -= t * cash * discount;
    }
    double step = (value - price[i]) * (1 + y) / slope;
    y -= step;
    if (fabs(step) < 1e-10) break;
  }
  rate[i] = y;
}

K ising(signed char* spin, const float* R chance, float beta, int colour, int n) {
  int i = Y, j = 2 * X + (i + colour) % 2;
  if (i >= n || j >= n) return;
  int field = spin[(i + n - 1) % n * n + j] + spin[(i + 1) % n * n + j] +
              spin[i * n + (j + n - 1) % n] + spin[i * n + (j + 1) % n];
  int s = spin[i * n + j];
  if (chance[i * n + j] < expf(-2 * beta * s * field)) spin[i * n + j] = -s;
}

K pair_distances(const float* R x, int* R counts, float reach, int n, int bins) {
  int j = X, i = Y;
  if (i >= j || j >= n) return;
  float r2 = 0;
  for (int c = 0; c < 3; c++) {
    float d = x[3 * i + c] - x[3 * j + c];
    d -= rintf(d);
    r2 += d * d;
  }
  int k = sqrtf(r2) / reach * bins;
  if (k < bins) atomicAdd(&counts[k], 1);
}

K viterbi(const unsigned char* R seen, const float* R move, const float* R emit,
          const float* R score, float* R next, int t, int n, int length, int s, int symbols) {
  int to = X, i = Y;
  if (i >= n || to >= s) return;
  float best = -3.4e38f;
  for (int from = 0; from < s; from++) best = fmaxf(best, score[i * s + from] + move[from * s + to]);
  next[i * s + to] = best + emit[to * symbols + seen[i * length + t]];
}

K conv_layer(const float* R x, const float* R weight, const float* R bias, float* R y, int c, int f,
             int h, int w, int r) {
  int j = X, i = Y, b = blockIdx.z / f, o = blockIdx.z % f;
  if (i >= h || j >= w) return;
  float total = bias[o];
  for (int k = 0; k < c; k++)
    for (int p = 0; p < r; p++)
      for (int q = 0; q < r; q++) {
        int row = i + p - r / 2, column = j + q - r / 2;
        if (row >= 0 && row < h && column >= 0 && column < w)
          total += x[((b * c + k) * h + row) * w + column] * weight[((o * c + k) * r + p) * r + q];
      }
  y[((b * f + o) * h + i) * w + j] = fmaxf(total, 0.f);
}

K beamform(const float* R signal, const float* R position, float* R image, float pitch, int sensors,
           int samples, int h, int w) {
  int j = X, i = Y;
  if (i >= h || j >= w) return;
  float depth = (i + 1) * pitch, across = j * pitch, total = 0;
  for (int s = 0; s < sensors; s++) {
    float side = across - position[s], delay = depth + sqrtf(depth * depth + side * side);
    int k = delay;
    if (k + 1 < samples) {
      const float* at = signal + s * samples + k;
      total += at[0] + (delay - k) * (at[1] - at[0]);
    }
  }
  image[i * w + j] = total;
}

K electric(float* R ex, float* R ey, const float* R hz, int n, int m) {
  int j = X, i = Y, p = i * m + j;
  if (i >= n || j >= m) return;
  if (i > 0) ey[p] -= 0.5f * (hz[p] - hz[p - m]);
  if (j > 0) ex[p] -= 0.5f * (hz[p] - hz[p - 1]);
}

K magnetic(const float* R ex, const float* R ey, float* R hz, int n, int m) {
  int j = X, i = Y, p = i * m + j;
  if (i < n - 1 && j < m - 1) hz[p] -= 0.7f * (ex[p + 1] - ex[p] + ey[p + m] - ey[p]);
}
