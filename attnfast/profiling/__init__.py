"""Where a decoder's time goes as its sentences grow. Only `api.profile` is public."""
