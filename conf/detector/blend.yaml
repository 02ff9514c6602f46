defaults:
  - /defaults/blend@_here_
