defaults:
  - /defaults/detr@_here_
