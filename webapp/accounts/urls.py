from django.contrib.auth.views import LogoutView
from django.urls import path

from webapp.accounts import views
from webapp.accounts.api import Tokens, Users
from webapp.api.generics import routes_of

pages = [
    path("sign-in/", views.SignIn.as_view(), name="sign-in"),
    path("sign-in/<str:secret>/", views.sign_in_by_link, name="sign-in-link"),
    path("sign-out/", LogoutView.as_view(), name="sign-out"),
    path("account/", views.account, name="account"),
    path("account/password/", views.set_password, name="password"),
    path("account/tokens/", views.create_token, name="tokens"),
    path("account/tokens/<int:pk>/revoke/", views.revoke_token, name="token-revoke"),
    path("users/", views.user_list, name="users"),
    path("users/<int:pk>/", views.user_detail, name="user"),
    path("users/<int:pk>/deactivate/", views.deactivate, name="user-deactivate"),
    path("users/<int:pk>/reactivate/", views.reactivate, name="user-reactivate"),
]
api = routes_of({"tokens": Tokens, "users": Users})
