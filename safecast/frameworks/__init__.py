"""One adapter a folder. `safecast.adapter` states what each must offer."""
