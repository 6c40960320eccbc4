partial[i & 3][thread.x & 7] = total;
